"""Downloads files from the Hugging Face Hub."""

from pathlib import Path
from unittest import mock

MAX_TIMEOUT_SECONDS = 2**31 // 1000  # the client passes its timeout to epoll, in milliseconds


def download_files(repository, patterns):
    from huggingface_hub import constants, snapshot_download

    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    with mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", timeout):
        return Path(snapshot_download(repository, allow_patterns=patterns))
