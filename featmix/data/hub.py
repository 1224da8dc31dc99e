"""Which commit a revision on the Hugging Face Hub stands for, and which files it has."""

import textwrap
from pathlib import Path

from featmix import console
from featmix.data.cache import load_arrays, store_arrays
from featmix.errors import FeatmixError

CACHE_KIND = "hub-1"
TIMEOUT_SECONDS = 10


def repository_files(repo: str, revision: str) -> tuple[str, list[str]]:
    """Return the commit and its files. If the Hub cannot be asked, its last answer is used."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import RevisionNotFoundError

    key = Path(constants.HF_HUB_CACHE, repo)
    known = load_arrays(CACHE_KIND, key / revision)
    earlier = str(known.get("commit", ""))
    if earlier == revision:  # A commit never changes.
        return earlier, known["files"].tolist()
    try:
        info = HfApi().dataset_info(repo, revision=revision, timeout=TIMEOUT_SECONDS)
    except RevisionNotFoundError as error:
        raise FeatmixError(
            f"{repo} has no revision {revision}. Change dataset.revision."
        ) from error
    except Exception as error:  # The library's HTTP client differs between its releases.
        if not known:
            raise download_error(repo, error) from error
        console.complain_once(f"Cannot ask the Hub about {repo}. Using the revision {earlier}.")
        return earlier, known["files"].tolist()
    commit, files = str(info.sha), [file.rfilename for file in info.siblings or []]
    if earlier not in ("", commit):
        console.warn(
            f"The revision {revision} of {repo} has moved to {commit}, so runs start afresh. "
            f"To reuse or resume earlier runs, set dataset.revision={earlier}."
        )
    for name in (commit, revision):
        store_arrays(CACHE_KIND, key / name, commit=commit, files=files)
    return commit, files


def download_error(repo: str, cause: object) -> FeatmixError:
    return FeatmixError(
        f"Cannot download {repo} from the Hugging Face Hub: {textwrap.shorten(str(cause), 200)}\n"
        "Check dataset.repo and the network, and repeat the command. For a private or gated "
        "dataset, accept its terms and run `hf auth login`."
    )
