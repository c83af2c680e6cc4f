"""The variables that keep a relaunch out of experiment trackers and model hubs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

# WANDB_DISABLED and DISABLE_MLFLOW_INTEGRATION are left out on purpose: with them, a Trainer
# that was told to report to these trackers raises an error.
_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",  # the one such mode that its old and new clients share
    "CLEARML_OFFLINE_MODE": "1",
    "DVCLIVE_TEST": "1",  # no DVC experiment is saved and nothing goes to Studio
    "DVC_STUDIO_OFFLINE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# What is in the cache then loads at once, with no request that would be retried.
HUB_OFFLINE = "HF_HUB_OFFLINE"
# These name a server, or something that exists only there.
_REMOTE = """
    MLFLOW_RUN_ID MLFLOW_EXPERIMENT_ID MLFLOW_REGISTRY_URI
    TRACKIO_SPACE_ID TRACKIO_SERVER_URL TRACKIO_DATASET_ID TRACKIO_BUCKET_ID TRACKIO_WEBHOOK_URL
"""


def hub_is_offline() -> bool:
    """Whether the user has switched the Hugging Face hub off."""
    return os.environ.get(HUB_OFFLINE, "").upper() in ("1", "ON", "YES", "TRUE")


def switched_off(environment: Mapping[str, str], scratch: Path, network: bool) -> dict[str, str]:
    """Returns the variables with trackers off. One that has no switch writes to `scratch`."""
    remote = _REMOTE.split()
    return {
        **{name: value for name, value in environment.items() if name not in remote},
        **_OFF,
        **({} if network else {HUB_OFFLINE: "1"}),
        "MLFLOW_TRACKING_URI": (scratch / "mlflow").as_uri(),
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "TRACKIO_DIR": str(scratch / "trackio"),
        "__AIM_REPO_NAME__": str(scratch / "aim"),  # joined to the repository's path, it wins
    }
