"""`dataset=hub`: the shards of a repository on the Hugging Face Hub, kept in its own cache."""

import glob
from pathlib import Path

from featmix import console
from featmix.data.dataset import Dataset
from featmix.data.hub import download_error, repository_files
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.datasets.shards import CLASS_FILES, SHARD_NAME, choose_shards, read_shards
from featmix.errors import FeatmixError


@register_dataset("hub")
def read(settings: DatasetSettings) -> Dataset:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    settings.measure_defaults()
    repo, commit = str(settings.repo), str(settings.revision)
    files = repository_files(repo, commit)[1]
    if not any(map(SHARD_NAME.fullmatch, files)):
        raise FeatmixError(
            f"{repo} has no Parquet or WebDataset shards. If the Hub has converted it, set "
            "dataset.revision=refs/convert/parquet. Or download it, and use dataset=folder."
        )
    shards = [name for split in choose_shards(files, settings, repo)[0].values() for name in split]
    needed = shards + [name for name in files if Path(name).name in CLASS_FILES]

    def cached(name: str) -> object:
        return try_to_load_from_cache(repo, name, revision=commit, repo_type="dataset")

    if absent := [name for name in needed if not isinstance(cached(name), str)]:
        console.say(f"Downloading {len(absent):,} files of {repo}, at revision {commit}.")
        try:
            patterns = list(map(glob.escape, absent))
            snapshot_download(repo, repo_type="dataset", revision=commit, allow_patterns=patterns)
        except Exception as error:  # The library's HTTP client differs between its releases.
            raise download_error(repo, error) from error
        if absent := [name for name in absent if not isinstance(cached(name), str)]:
            raise download_error(repo, f"{absent[0]} is not in the cache")
    folder = Path(str(cached(shards[0]))).parents[shards[0].count("/")]
    return read_shards(folder, files, settings)
