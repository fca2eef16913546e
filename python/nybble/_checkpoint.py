"""From what the user calls MODEL to a checked model, downloading as late and as little as possible."""

import fnmatch
import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nybble import _arguments, _core, _options, _reports
from nybble._core import Error
from nybble._files import read_optional_json
from nybble._ranks import leader
from nybble._speculation import Speculation
from nybble._text import codec

if TYPE_CHECKING:
    from nybble._hub import Repository

_CONFIG_FILES = ("config.json", "hf_quant_config.json", "generation_config.json")
USUAL_RANKS = (2, 4, 8)
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DOES_NOT_FIT = "not enough memory on "  # How the memory budget starts its refusal.
_HUB_ID = re.compile(r"\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)


class Configs:
    """A folder, a Hugging Face id or a built-in config. Opening it downloads the config files alone.

    `options` are those of the table. The engine's are passed over.
    """

    def __init__(
        self, location: str | os.PathLike[str], *, revision: str | None = None, **options: Any
    ) -> None:
        self._model_options = _options.for_model(options)
        config = options.get("speculative_config")
        speculation = None if config is None else Speculation.read("speculative_config", config)
        ranks = options.get("tensor_parallel_size") or 1
        if speculation and speculation.ranks not in (None, ranks):
            raise Error(
                f"draft_tensor_parallel_size in speculative_config must be {ranks}, not {speculation.ranks}: "
                "a drafter is split as its model is"
            )
        self.name = _arguments.text(
            "model", os.fspath(location) if isinstance(location, os.PathLike) else location
        )
        self._repository = self._find_repository(revision, may_be_on_hub=isinstance(location, str))
        # A built-in config has only a name, under which no files are found.
        self.folder = self._repository.folder if self._repository else Path(os.path.expanduser(self.name))
        self._fetch_present(_CONFIG_FILES)
        self._drafter: Configs | None = None
        if speculation and speculation.model is not None:
            self._drafter = _HeadConfigs(speculation.model, revision=speculation.revision)
        # The keywords of `_core.Model` that name the drafter, with any folder of its own.
        self.drafter_options: dict[str, Any] = (
            {"speculative_config": speculation.for_core(self._drafter.folder if self._drafter else None)}
            if speculation
            else {}
        )

    def plan(self, options: _core.EngineOptions, **changes: Any) -> _reports.Plan:
        return _core.plan(self.folder, options, **self._model_options | changes, **self.drafter_options)

    def fetch_matching(self, patterns: tuple[str, ...]) -> None:
        if self._repository:
            for pattern in patterns:
                self._repository.fetch(fnmatch.filter(self._repository.files, pattern))

    def _find_repository(self, revision: str | None, *, may_be_on_hub: bool) -> "Repository | None":
        path = os.path.expanduser(self.name)  # pathlib would raise for an unknown user or a long name.
        if os.path.isfile(path):
            raise Error(
                f"{self.name} is a file: give the folder that holds config.json and the safetensors files"
            )
        if os.path.isdir(path) or is_built_in(self.name):
            if revision is not None:
                raise Error(f"a revision needs a Hugging Face id, and {self.name} is local")
            return None
        if not (may_be_on_hub and _is_hub_id(self.name)):
            raise Error(self._describe_unknown_name())
        from nybble._hub import Repository  # Slow to import, and a folder does not need it.

        return Repository(self.name, None if revision is None else _arguments.text("revision", revision))

    def _describe_unknown_name(self) -> str:
        return (
            f"'{self.name}' is not a folder, a Hugging Face id (OWNER/NAME) or a built-in config "
            f"({', '.join(_core.built_in_models())})"
        )

    def _fetch_present(self, names: tuple[str, ...]) -> None:
        if self._repository:
            self._repository.fetch(name for name in names if name in self._repository.files)


class _HeadConfigs(Configs):
    def _describe_unknown_name(self) -> str:
        return f"the model in speculative_config, '{self.name}', is not a folder or a Hugging Face id"


class Checkpoint(Configs):
    """Configs of a model that the engine can run. Its other files are downloaded when they are opened."""

    def __init__(
        self, location: str | os.PathLike[str], *, load_format: str = "auto", **options: Any
    ) -> None:
        if load_format not in ("auto", "dummy"):
            raise Error(f"unknown load format {load_format!r}: use auto or dummy")
        super().__init__(location, **options)
        self.is_dummy = load_format == "dummy"
        if is_built_in(self.name) and not self.is_dummy:
            raise Error(f"{self.name} is a built-in config without weights: it needs the load format 'dummy'")
        sources = (self._repository, self._drafter and self._drafter._repository)
        self._repositories = [repository for repository in sources if repository]
        # The config of a remote model is enough to refuse its architecture or quantisation.
        self.model = self._opener(generate_weights=self.is_dummy or bool(self._repositories))()

    def open_text(self, tokenizer: str | None = None, chat_template: str | None = None) -> codec.TextCodec:
        """`tokenizer` is a folder or a Hugging Face id, whose text files replace the checkpoint's."""
        if tokenizer is None:
            self._fetch_present(codec.FILES)
        folder = self.folder if tokenizer is None else _tokenizer_folder(tokenizer)
        return codec.TextCodec(folder.absolute(), self.model.max_positions, chat_template, self.folder)

    def open_weights(self, options: _options.EngineOptions, *, one_rank_alone: bool = False) -> _core.Model:
        """Downloads the weights if need be, and gives the model's warnings. The result is rank 0's share."""
        if self.model.ranks > 1 and not one_rank_alone:
            leader.choose_gpus(options.device, self.model.ranks)
        if self._repositories and not self.is_dummy:
            for repository in reversed(self._repositories):  # A drafter that cannot be had should show first.
                self._download_weights(repository, options)
            self.model = self._opener(generate_weights=False)()
        for message in self.model.warnings:
            warnings.warn(message, stacklevel=1)
        return self.model

    def load(self, options: _options.EngineOptions, progress: Callable[[int, int], object]) -> _core.Engine:
        """After `open_weights`. It starts any other ranks, which end with the engine."""
        try:
            if self.model.ranks == 1:
                return _core.Engine(self.model, options, progress)
            open_model = self._opener(generate_weights=self.is_dummy)
            with leader.leading(open_model, options, self.model.ranks) as group:
                return _core.Engine(self.model, options, progress, group)
        except Error as error:
            # If it would fit an idle device, the fault is another program's.
            if str(error).startswith(_DOES_NOT_FIT) and not (plan := self.plan(options))["fits"]:
                raise self._with_remedies(str(error), plan, options) from None
            raise

    def fetch_weights(self) -> None:
        """Downloads the weights if need be, whether or not they would fit in memory."""
        if self._repository:
            self._repository.fetch(self._weight_files(self._repository))

    def _opener(self, *, generate_weights: bool) -> Callable[..., _core.Model]:
        return functools.partial(
            _core.Model,
            self.folder,
            generate_weights=generate_weights,
            **self._model_options,
            **self.drafter_options,
        )

    def _download_weights(self, repository: "Repository", options: _options.EngineOptions) -> None:
        missing = [name for name in self._weight_files(repository) if not (repository.folder / name).exists()]
        if missing:
            self._check_memory(options)
            repository.fetch(missing)

    def _weight_files(self, repository: "Repository") -> list[str]:
        """The single file, or else those that the index names: repositories often hold other copies."""
        if _SINGLE_FILE in repository.files or _INDEX_FILE not in repository.files:
            return [_SINGLE_FILE]
        repository.fetch([_INDEX_FILE])
        index = repository.folder / _INDEX_FILE
        shards = read_optional_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise Error(f"{index} has no weight_map from tensor names to file names")
        return sorted(set(shards.values()))

    def _check_memory(self, options: _options.EngineOptions) -> None:
        """Refuses what can never fit. The engine makes the exact check, against free memory."""
        plan = self.plan(options)
        if not plan["fits"]:
            raise self._with_remedies(str(plan["memory_note"]), plan, options)

    def _with_remedies(self, refusal: str, plan: _reports.Plan, options: _options.EngineOptions) -> Error:
        if plan["device"]["backend"] != "cuda":
            return Error(refusal)
        if self._fits(options.changed(offload_experts=True)):
            refusal += "; offload_experts would run it, more slowly, from host memory"
        for ranks in USUAL_RANKS:
            if ranks > self.model.ranks and self._fits(options, tensor_parallel_size=ranks):
                return Error(f"{refusal}; it would fit {ranks} such GPUs, with tensor_parallel_size {ranks}")
        return Error(refusal)

    def _fits(self, options: _core.EngineOptions, **changes: Any) -> bool:
        try:
            return bool(self.plan(options, **changes)["fits"])
        except Error:  # The model cannot be split so, or has no experts.
            return False


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and "--" not in name and ".." not in name


def _tokenizer_folder(name: str) -> Path:
    path = os.path.expanduser(name)
    if os.path.isfile(os.path.join(path, "tokenizer.json")):
        return Path(path)
    if os.path.exists(path) or not _is_hub_id(name):
        raise Error(f"the tokenizer '{name}' is not a folder with a tokenizer.json, or a Hugging Face id")
    from nybble._hub import Repository

    repository = Repository(name, None, first_file="tokenizer.json")
    repository.fetch(file for file in codec.FILES if file in repository.files)
    return repository.folder


def require_weights(name: str) -> None:
    """For a command that has no use for generated weights."""
    if is_built_in(name):
        raise Error(f"{name} is a built-in config without weights: give a folder or a Hugging Face id")


def is_built_in(name: str) -> bool:
    """A folder of the same name comes first."""
    return name in _core.built_in_models() and not Path(name).is_dir()
