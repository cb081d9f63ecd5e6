"""`train`: one loop for every objective, with its checkpoints and measurements."""

import contextlib
import importlib.util
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import dlmjax
from dlmjax.arguments import checked
from dlmjax.data.columns import Columns
from dlmjax.data.sources import Data
from dlmjax.data.splits import first_quartets, has_test_items, select
from dlmjax.errors import DlmjaxError
from dlmjax.files import read_json, write_file
from dlmjax.models import devices, distributed
from dlmjax.models.adapter import Adapter, Record
from dlmjax.models.adapter_folder import INFO_FILE, load_adapter, read_checkpoint
from dlmjax.models.lora import lora_shapes
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.models.saving import write_model
from dlmjax.models.weights import build_transformer, random_transformer
from dlmjax.terminal import notice, progress_bar
from dlmjax.training import memory, skew, stopping
from dlmjax.training.batch import group_shape
from dlmjax.training.examples import TrainingData, load_training_data
from dlmjax.training.folder import TREES, Writer, claim, identity
from dlmjax.training.recipe import Recipe, load_recipe
from dlmjax.training.settings import LEAST_DEFAULT_STEPS
from dlmjax.training.trainer import Trainer, check_suits

# One batch's loss is noisy, so the loss shown is the mean over this many steps.
_LOSS_STEPS = 10


@checked
def train(
    model: ModelSource,
    recipe: str | Path | Recipe = "sft",
    data: Data = "bbq",
    out: str | os.PathLike[str] | None = None,
    *,
    columns: Columns = None,
    progress: bool = True,
    **settings: Any,
) -> Adapter | Model:
    """Train an adapter into the folder `out`, or resume the run that it holds.

    Args:
        model: A model, or a name that `load` takes.
        recipe: A bundled recipe's name, a TOML file or a `Recipe`.
        data: Items, or a table of `prompt` and `response`: a name, a path or a DataFrame.
        out: The training folder; by default checkpoints/RECIPE.
        columns: The data's own names for our columns, as {"label": "gold"}.
        progress: Show a progress bar.
        **settings: Any field of `Recipe`. They override the recipe's.

    Returns:
        The adapter, or the model if the recipe trains all weights.

    Example:
        >>> adapter = dlmjax.train("demo", "sft-js", "demo", steps=20)  # doctest: +SKIP
    """
    model = as_model(model)
    with distributed.together(), contextlib.ExitStack() as cleanup:
        chosen = load_recipe(recipe, model.config.family, **settings)
        plan, examples = prepare_training(model, chosen, data, columns)
        folder = Path(out).expanduser() if out else Path("checkpoints", plan.name)
        stored = _stored_recipe(folder)
        # The first release had no least number of steps, and its runs keep their length.
        by_epochs = chosen.steps_by_epochs(len(examples.examples))
        if not chosen.steps and stored.get("steps") == by_epochs:
            plan = plan.replace(steps=by_epochs)
        if plan.rollout:
            plan = plan.with_stored_labels(model.config, json.dumps(stored))
        info, writer, probe = _describe(model, plan, examples), None, None
        distributed.require_same(f"{info['arm']} {plan.seed}")
        if distributed.is_leader():
            probe = None if skew.read_skew(folder) else _probe(model, plan, examples)
            writer = cleanup.enter_context(claim(folder, info, plan.tensorboard))
            if probe and skew.skew_path(folder, "after").exists():
                notice(f"The skew tables in {folder} are damaged, and are measured again.")
        start = int(distributed.exchange(str(writer.saved_step if writer else 0))[0])
        # A finished adapter needs no weights read.
        if start != plan.steps or probe or plan.weights != "lora":
            trainer = _trainer(model, plan, examples)
            _measure(probe, trainer, skew.skew_path(folder, "before"))
            if start:
                trainer.restore(start, *(read_checkpoint(folder, start, tree) for tree in TREES))
                notice(f"Resuming {folder} after step {start} of {plan.steps}.")
            if start != plan.steps:
                _run(trainer, examples, writer, progress and distributed.is_leader())
            _measure(probe, trainer, skew.skew_path(folder, "after"))
            if writer and plan.weights != "lora":
                dtype = devices.choose_dtype(model.config, plan.saved_dtype or model.dtype)
                write_model(folder, model.checkpoint, trainer.by_name(trainer.weights), dtype)
    if plan.weights == "lora":
        return load_adapter(folder)
    return Model(folder, dtype=model.dtype, mesh=model.mesh)


def prepare_training(
    model: Model, recipe: Recipe, data: Data, columns: Columns = None
) -> tuple[Recipe, TrainingData]:
    """The checked recipe, with its window and steps, and its examples. This reads no weights."""
    recipe = recipe.replace(window=recipe.window or model.sampler_defaults["window"])
    _check(model, recipe)
    examples = load_training_data(data, model, recipe, columns)
    least = 1 if recipe.epochs or recipe.items else LEAST_DEFAULT_STEPS
    steps = recipe.steps or max(least, recipe.steps_by_epochs(len(examples.examples)))
    return recipe.replace(steps=steps), examples


def _stored_recipe(folder: Path) -> dict[str, Any]:
    """That of the leader's folder, which other hosts may not see. `claim` reports a damaged one."""
    recipe = {}
    with contextlib.suppress(LookupError, TypeError, ValueError):
        recipe = dict(read_json(folder / INFO_FILE)["recipe"])
    return json.loads(distributed.exchange(json.dumps(recipe))[0])


def _run(trainer: Trainer, data: TrainingData, writer: Writer | None, progress: bool) -> None:
    recipe, stop = trainer.recipe, stopping.Stop()

    def save() -> None:
        if writer and trainer.steps_done > writer.saved_step:
            writer.save(trainer.steps_done, trainer.snapshot())

    def next_sums() -> Any:
        return trainer.local_sums(data.batch(trainer.steps_done, recipe.batch_size))

    def any_stopped() -> int:
        return max(map(int, distributed.exchange(str(stop.signal))))

    left, losses = trainer.steps - trainer.steps_done, []
    with stop.listening(), progress_bar("Training", left, progress) as advance:
        for _ in range(left):
            started = time.perf_counter()
            sums = stop.unless_asked(next_sums)
            # Saved at once, since another process may be long in finishing its step.
            if stop.signal:
                save()
            if any_stopped():
                break
            assert sums is not None
            sums, metrics = trainer.evaluate(sums)
            # Only now are the weights known to give a finite loss.
            if trainer.steps_done % recipe.checkpoint_every == 0:
                save()
            trainer.update(sums, metrics)
            del sums
            if writer:
                writer.log(metrics | {"seconds": round(time.perf_counter() - started, 4)})
            losses.append(metrics["loss"])
            advance(1, f"loss {np.mean(losses[-_LOSS_STEPS:]):#.3g}")
        save()
        if writer:
            writer.wait()
    if progress and losses:
        notice(_loss_summary(losses, trainer.steps_done))
    if signal := any_stopped():
        notice(f"Stopped after step {trainer.steps_done}. Run the same command again to resume.")
        raise stopping.as_exception(signal)


def _loss_summary(losses: list[float], last_step: int) -> str:
    """The mean loss at each end of this job's steps."""
    count = min(_LOSS_STEPS, max(len(losses) // 2, 1))
    ends = {last_step - len(losses) + count: losses[:count], last_step: losses[-count:]}
    parts = [
        f"{np.mean(values):#.3g} in "
        + (f"steps {end - count + 1}–{end}" if count > 1 else f"step {end}")
        for end, values in ends.items()
    ]
    return f"Loss: {', and '.join(parts)}."


def _check(model: Model, recipe: Recipe) -> None:
    """What can be refused before any data or weights are read."""
    objective = recipe.objective_fn
    if model.adapter:
        raise DlmjaxError("training starts from a base model, and this one has an adapter")
    check_suits(recipe, model.config)
    if objective.rolls_out and recipe.window:
        recipe.rollout_cells(model.config, recipe.window)
    lora_shapes(model.config, recipe.rank, recipe.projections)
    if recipe.weights == "lora" and recipe.rank > model.config.width:
        raise DlmjaxError(f"rank {recipe.rank} exceeds the model's width of {model.config.width}")
    needed = memory.BYTES_PER_TRAINED_WEIGHT * model.config.weights
    room, mesh = devices.total_memory(model.mesh.local_devices[0]), model.mesh.shape
    if recipe.weights != "lora" and needed > room * mesh["fsdp"] * mesh["tensor"]:
        count = math.ceil(needed / room)
        advice = f"split them with --fsdp {count} or more"
        if count > model.mesh.size:
            advice = f"train an adapter instead, or use a machine with {count} or more devices"
        raise DlmjaxError(
            f"training all weights needs about {needed / 2**30:.0f} GiB, and a device has "
            f"{room / 2**30:.0f}: {advice}"
        )
    if recipe.tensorboard and not importlib.util.find_spec("tensorboardX"):
        raise DlmjaxError("TensorBoard logs need `pip install tensorboardX`")


def _describe(model: Model, recipe: Recipe, data: TrainingData) -> dict[str, Any]:
    assert recipe.steps
    if recipe.weights == "scratch":
        config = json.dumps(model.checkpoint.raw_config, sort_keys=True)
        fingerprint = xxhash.xxh3_64_hexdigest(config.encode())
    else:
        fingerprint = model.checkpoint.fingerprint
    settings = recipe.as_json() | recipe.rule_versions(model.config)
    if Path(recipe.lexicon).is_file():
        settings["lexicon"] = str(Path(recipe.lexicon).absolute())
    record = Record(
        base=model.checkpoint.hub_id or model.checkpoint.folder.resolve().name,
        base_fingerprint=fingerprint,
        recipe=settings,
        arm=recipe.name,
        seed=recipe.seed,
        items=data.seen(recipe.steps * recipe.batch_size),
    )
    info = {
        "dlmjax": dlmjax.__version__,
        "family": model.config.family_name,
        "hub_id": model.checkpoint.hub_id,
        "dtype": model.dtype.name,
        "data": data.fingerprint,
        "hardware": devices.describe_hardware(),
        "lexicon_dropped": data.lexicon.dropped if data.lexicon else [],
        **record.as_json(),
    }
    # The name alone would pool runs whose flags differ. An alpha of 32 is one of 32.0.
    settings = json.loads(json.dumps(identity(info) | {"seed": None}), parse_int=float)
    shared = json.dumps(settings, sort_keys=True)
    return info | {"arm": f"{recipe.name}-{xxhash.xxh3_64_hexdigest(shared.encode())[:6]}"}


def _trainer(model: Model, recipe: Recipe, data: TrainingData) -> Trainer:
    config, mesh, wide = model.config, model.mesh, np.dtype(np.float32)
    if recipe.weights == "lora":
        base = model.network
    elif recipe.weights == "scratch":
        base = random_transformer(config, wide, mesh, recipe.seed)
    else:
        base = build_transformer(config, wide, mesh, lambda name, _: model.checkpoint.read(name))
    filler = model.tokenizer.token_id("<|endoftext|>")
    groups = group_shape(data.examples)
    return Trainer(base, mesh, recipe, filler_id=filler, dtype=model.dtype, groups=groups)


def _probe(model: Model, recipe: Recipe, data: TrainingData) -> skew.Probe | None:
    items = data.all_items
    if items is None or not recipe.skew_items or not recipe.window:
        return None
    split = "test" if has_test_items(items) else "train"
    chosen = first_quartets(select(items, split), recipe.skew_items)
    return skew.Probe(model, chosen, data.lexicon, recipe.prompt, recipe.window, recipe.system)


def _measure(probe: skew.Probe | None, trainer: Trainer, path: Path) -> None:
    if probe:
        table = probe.measure(trainer.network, trainer.mesh)
        write_file(path, table.to_csv(index=False))
