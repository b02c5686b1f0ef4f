"""Learners hold a module and its optimizer."""

from obsray.rllib.core.learner.learner import Learner
from obsray.rllib.core.learner.learner_group import LearnerGroup

__all__ = ["Learner", "LearnerGroup"]
