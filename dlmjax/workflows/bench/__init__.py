"""`dlmjax bench`: dlmjax beside PyTorch and the device's own matmul rate, with no network."""
