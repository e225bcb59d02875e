"""`truestep watch`, inside the script: the recorder that is put into each of its processes."""
