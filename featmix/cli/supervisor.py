"""Stored configs name the callback here."""

from featmix.launch.supervisor import Supervisor

__all__ = ["Supervisor"]
