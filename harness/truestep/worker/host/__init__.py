"""The machine that a process runs on: its cores, memory and tools, and a task's place on it."""
