"""The npu target for truestep."""
