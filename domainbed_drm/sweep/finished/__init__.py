"""What follows a sweep: scoring its models anew, trimming them, and fitting one model for use."""
