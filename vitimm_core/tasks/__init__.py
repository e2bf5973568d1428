"""What is predicted: the task types, label parsing, splits, and the statistics that the task types share."""

from vitimm_core.tasks.base import Task
from vitimm_core.tasks.type_inference import infer_task

__all__ = ["Task", "infer_task"]
