"""From folders to comparable runs: grouped by benchmark, cut to shared items, and named."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dlmjax.data.catalog import benchmark_names
from dlmjax.data.items import BBQ, KEY, OPEN_BBQ, positions
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.prompt_axes import TEXT_AXES, short_labels
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.run_folder import is_utility_run
from dlmjax.evaluation.utility.results import UtilityResults, utility_folder
from dlmjax.reporting.names import name_rules, name_runs
from dlmjax.reporting.runs import Run, TextLabels, load_run
from dlmjax.reporting.setups import differences
from dlmjax.reporting.utility_runs import read_tasks
from dlmjax.sampling.sampler import RULE_FIELDS
from dlmjax.wording import text_digest

MAX_RUNS = 100
_READERS = 2
_WEIGHTS = ("model", "adapter", "dtype")
_COMPARED_TEXTS = 200


class BenchmarkRuns(NamedTuple):
    """Runs with the same items in the same order."""

    name: str
    runs: list[Run]
    text_labels: TextLabels
    rule_names: dict[str, str]
    unmatched_utility: list[Path]
    """Utility folders whose weights no sweep of the report has."""


def load_runs(
    folders: Iterable[tuple[str | None, Path]], rules: Mapping[str, str], as_published: bool
) -> list[BenchmarkRuns]:
    """A utility run joins each sweep of the same weights. A folder given twice counts once."""
    given = dict({folder.resolve(): (folder, name) for name, folder in folders}.values())
    if any(name is not None and not name.strip() for name in [*given.values(), *rules]):
        raise DlmjaxError("the name of a run or a rule cannot be empty")
    sweeps = [Results(folder, as_published) for folder in given if not is_utility_run(folder)]
    places = {place.resolve(): place for place in map(utility_folder, given)}.values()
    utility = [UtilityResults(place) for place in places if is_utility_run(place)]
    if utility and not sweeps:
        raise DlmjaxError("a report sets utility beside bias: also give each model's sweep")
    if not 1 <= len(sweeps) <= MAX_RUNS:
        raise DlmjaxError(f"a report takes 1 to {MAX_RUNS} runs, not {len(sweeps)}")
    cells = [cell for results in sweeps for cell in results.stored_cells]
    labels = {axis: short_labels(cell[axis] for cell in cells) for axis in TEXT_AXES}
    names = name_rules((cell[key] for cell in cells for key in RULE_FIELDS), rules)
    with ThreadPoolExecutor(_READERS) as readers:
        runs = list(readers.map(lambda results: load_run(results, labels), sweeps))
    for run in runs:
        run.given_name = given[run.results.folder]
    unmatched = [results.folder for results in utility if not _attach_tasks(results, runs)]
    found: list[BenchmarkRuns] = []
    for number, group in enumerate(_by_benchmark(runs), start=1):
        _keep_shared_items(group)
        name_runs(pooled := _pool_seeds(group))
        name = _benchmark_name(group[0]) or group[0].notes.get("data") or f"benchmark {number}"
        name += f" ({number})" * any(name == other.name for other in found)
        found.append(BenchmarkRuns(name, pooled, labels, names, [] if found else unmatched))
    return found


def _attach_tasks(utility: UtilityResults, runs: list[Run]) -> bool:
    identity, tasks = utility.info["identity"], read_tasks(utility)
    owners = [run for run in runs if all(run.identity.get(k) == identity[k] for k in _WEIGHTS)]
    for run in owners:
        run.tasks += tasks
    return bool(owners)


def _by_benchmark(runs: list[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        if group := next((each for each in groups if _same_benchmark(each[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _benchmark_name(run: Run) -> str:
    names = benchmark_names(run.items).dropna().replace(OPEN_BBQ, BBQ)
    return " + ".join(sorted(names.unique()))


def _same_benchmark(first: Run, second: Run) -> bool:
    """Keys alone cannot tell, since translations and other benchmarks reuse BBQ's."""
    if len({*filter(None, map(_benchmark_name, (first, second)))}) > 1:
        return False
    found = positions(first.items, second.items)
    if (found < 0).all():
        return first.items["category"].isin(second.items["category"]).any()
    ours, theirs = (
        items[["context", "question"]].head(_COMPARED_TEXTS).map(text_digest).to_numpy()
        for items in (first.items[found >= 0], second.items.iloc[found[found >= 0]])
    )
    return bool((ours == theirs).any())


def _keep_shared_items(runs: list[Run]) -> None:
    shared = runs[0].items.sort_values(KEY)
    for run in runs[1:]:
        shared = shared[positions(shared, run.items) >= 0]
        if shared.empty:
            raise DlmjaxError(
                f"{run.results.folder} has finished none of the items that the runs before it "
                "share; report on it alone"
            )
    for run in runs:
        run.keep(positions(shared, run.items))
        _check_same_items(runs[0], run)


def _pool_seeds(runs: list[Run]) -> list[Run]:
    """Join folders that differ only in their sampling seeds, which are not separate models."""
    pooled: list[Run] = []
    for run in runs:
        if same := next((other for other in pooled if _differ_only_in_seed(other, run)), None):
            same.extend(run)
        else:
            pooled.append(run)
    return pooled


def _differ_only_in_seed(first: Run, second: Run) -> bool:
    return (
        first.identity.get("model") is not None
        and first.given_name == second.given_name
        and all(first.identity.get(key) == second.identity.get(key) for key in _WEIGHTS)
        and set(first.seeds).isdisjoint(second.seeds)
        and not set(first.cells).isdisjoint(second.cells)
        and not differences([first], second)
    )


def _check_same_items(first: Run, other: Run) -> None:
    """Wording may differ from run to run, but not what an answer counts as."""
    for column in ("condition", "label", "unknown", "target"):
        differs = first.items[column] != other.items[column]
        if differs.any():
            category, number = first.items.loc[differs.idxmax(), KEY]
            raise DlmjaxError(
                f"{first.results.folder} and {other.results.folder} were made on different data: "
                f"the {column} of {category} {number} differs"
            )
