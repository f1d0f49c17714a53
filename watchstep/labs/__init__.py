"""What the labs need: self-checks that give hints, and students' copies made from the teacher's source."""

from watchstep.labs.checks import NotYet, answers, check, repeat, verify
from watchstep.labs.handout import NBGRADER_CONFIG, student_copy

__all__ = ["NBGRADER_CONFIG", "NotYet", "answers", "check", "repeat", "student_copy", "verify"]
