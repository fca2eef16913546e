"""Downloads from the Hugging Face Hub into its usual cache, and falls back on that cache offline."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from nybble._core import Error

_TIMEOUT_SECONDS = 10


class Repository:
    """One commit of a model or a dataset. `folder` holds `first_file`, and whatever `fetch` adds."""

    def __init__(
        self, name: str, revision: str | None, first_file: str = "config.json", kind: str = "model"
    ) -> None:
        self._kind = kind
        self._name = name
        self._revision = revision
        self._offline_reason: str | None = None
        describe = huggingface_hub.model_info if kind == "model" else huggingface_hub.dataset_info
        try:
            # Unlike a download, this call does not retry, so it says quickly that there is no network.
            info = describe(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # The Hub client's major versions raise different HTTP libraries' errors.
            self._offline_reason = self._explain(error)
            self.folder = self._cached_folder(first_file)
            self.files = {path.name for path in self.folder.iterdir() if path.exists()}
            return
        self.files = {file.rfilename for file in info.siblings or []}
        # Asking by the revision's name makes the cache remember its commit, for use offline.
        self.folder = self._download(first_file, revision).parent

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.folder / name).exists():
                continue
            if self._offline_reason:
                raise Error(f"{name} has not been downloaded, and {self._offline_reason}")
            self._download(name, revision=self.folder.name)

    def _cached_folder(self, name: str) -> Path:
        path = huggingface_hub.try_to_load_from_cache(
            self._name, name, revision=self._revision, repo_type=self._kind
        )
        if not isinstance(path, str):
            raise Error(self._offline_reason)
        return Path(path).parent

    def _download(self, name: str, revision: str | None) -> Path:
        if name not in self.files:
            advice = ": nybble reads transformers checkpoints in the safetensors format"
            raise Error(f"{self._name} has no {name}{advice if self._kind == 'model' else ''}")
        try:
            return Path(
                huggingface_hub.hf_hub_download(self._name, name, revision=revision, repo_type=self._kind)
            )
        except Exception as error:
            raise Error(f"cannot download {name}: {self._explain(error)}") from error

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        log_in = "run `hf auth login` or set HF_TOKEN"
        subject = f"'{self._name}' is not a folder, and"
        if isinstance(error, errors.GatedRepoError):
            return f"{self._name} is gated: ask for access on its Hugging Face page, then {log_in}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"{subject} the Hugging Face Hub has no such {self._kind} (if it is private, {log_in})"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._name} has no revision '{self._revision}'"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{subject} HF_HUB_OFFLINE forbids downloading it"
        if isinstance(error, errors.HfHubHTTPError):
            return f"{subject} the Hugging Face Hub answered HTTP {error.response.status_code} for it"
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return f"cannot write to {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}"
        detail = str(error).partition("\n")[0] or type(error).__name__
        return f"{subject} the Hugging Face Hub cannot be reached ({detail})"
