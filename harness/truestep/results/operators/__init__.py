"""The operator table: what it holds, its forms, and the operators that a user requires."""
