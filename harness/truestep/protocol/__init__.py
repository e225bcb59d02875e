"""What passes between pytest and its workers. It needs neither torch nor pytest."""
