"""`truestep watch`, outside the script: run its commands, have them judged, tell the verdict."""
