"""What every Python of a job does as it starts, apart from the guard."""

TASK_VARIABLE = "BUNDLE_TASK"  # The task's folder. It marks each process of the task.
DOWNLOADS_VARIABLE = "BUNDLE_DOWNLOADS"
# Each process writes its stack to a file in memory, which has this prefix and is removed at once.
STACK_FILE = "/dev/shm/bundle-stack-"
# Two of Linux's real-time signals. Python handles the first between two of its own steps, which
# is safe. The second also interrupts compiled code.
STACK_SIGNALS = (55, 56)
