"""What tasks share: their keys, and how those become a job."""
