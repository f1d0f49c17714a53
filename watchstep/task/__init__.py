"""The walking task, written once in torch. It never steps physics: a simulator does."""
