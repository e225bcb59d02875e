"""The sources of right answers: the rebuilt model, a tape, and each optimizer's rule."""
