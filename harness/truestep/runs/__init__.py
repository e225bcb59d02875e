"""Planning cases, driving workers, and having their traces judged."""
