"""Judging the stack. A warning needs evidence that jobs will fail; what is only suspicious is a notice."""
