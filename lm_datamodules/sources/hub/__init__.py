"""Data sets on the Hugging Face Hub."""

from lm_datamodules.sources.hub.source import HubSource

__all__ = ["HubSource"]
