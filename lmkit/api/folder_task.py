"""What a command without `--task` does if its data folder was made for another task than its model's."""

from collections.abc import Sequence
from pathlib import Path

from lmkit import released
from lmkit.api.request import Request
from lmkit.config.settings import Setting, last_value
from lmkit.data.storage.folder import MANIFEST, is_lmkit_manifest, read_manifest, shard_paths
from lmkit.messages import notice, warn
from lmkit.registry import TASKS

# Side arrays that every folder of a task has. The first task that fits counts.
_SIDE_ARRAYS = {
    "sentence_ranking": {"label", "id", "choice1", "choice2"},
    "token_classification": {"tagset"},
    "span_qa": {"question", "answers"},
    "sentence_prediction": {"label", "id"},
}


def task_from_folder(request: Request, inherited: Sequence[Setting]) -> list[Setting]:
    """Return a setting that chooses the data folder's task in place of the one in `inherited`, or else nothing.

    A task of the first release is only suggested, in a warning, so that the commands of that release do what they did.
    """
    models_task = last_value(inherited, "task._name")
    if last_value(request.early, "task._name") or not TASKS.is_built_in(models_task or ""):
        return []
    words = [*request.possible_data(), str(last_value(request.early, "predict.input", ""))]
    folders = {folder: _task_of(folder) for word in words if (folder := _data_folder(word))}
    if len(set(folders.values())) != 1:
        return []
    folder, task = folders.popitem()
    if task is None or task == models_task or not TASKS.is_built_in(task):
        return []
    if released.had_name("task", task):
        warn(f"{folder} was made for {task}, and is read with the model's task, {models_task}. Add --task {task}.")
        return []
    notice(f"Using --task {task}, which is the task of the data folder {folder}.")
    return [Setting("task", task, "--task")]


def _data_folder(word: str) -> Path | None:
    """Return the first folder that a possible value of DATA names, if lmkit has written it."""
    try:
        folder = Path(shard_paths(word)[0]).expanduser() if word else None
        return folder if folder and is_lmkit_manifest(folder / MANIFEST) else None
    except (OSError, RuntimeError, ValueError):  # it is no path at all
        return None


def _task_of(folder: Path) -> str | None:
    """Return the task whose side arrays the folder's manifest lists, or None if there is none, as for plain text."""
    sides = {name.partition(".")[2] for name in (read_manifest(folder) or {}).get("splits", {})}
    # These two are matched exactly, since a plugin's folder may well have arrays of such names among others.
    if sides - {"score"} == {"", "raw", "id"}:
        return "sentence_embedding"
    if sides == {"", "answers"}:
        return "instruction_tuning"
    return next((task for task, needed in _SIDE_ARRAYS.items() if needed <= sides), None)
