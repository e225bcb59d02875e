"""Reports of a run or a night: HTML, Markdown and JUnit XML. Nothing here needs numpy."""
