"""The transformer, its weights, tokenizers and adapters, and the devices they live on."""
