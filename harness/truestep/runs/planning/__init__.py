"""Planning: from what the user asked for to targets, configurations and cases."""
