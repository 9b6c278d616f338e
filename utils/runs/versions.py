"""Which code and which libraries are running, for the log."""

import importlib.metadata
import json
import subprocess
import sys

from selfsight.utils.paths import ROOT


def describe_versions() -> str:
    libraries = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "torchvision", "timm", "numpy")]
    return f"selfsight {_own_version()}, Python {sys.version.split()[0]}, {', '.join(libraries)}"


def _own_version() -> str:
    try:
        if (ROOT / ".git").exists():
            describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
            return "commit " + subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
        installed = importlib.metadata.distribution("selfsight")
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return "(commit unknown)"
    commit = json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return installed.version + (f" commit {commit[:7]}" if commit else "")
