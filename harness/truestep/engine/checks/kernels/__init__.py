"""The operator check: each call of a step, against float64 on the inputs that it really got."""
