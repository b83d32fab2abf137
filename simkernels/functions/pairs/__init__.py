"""Values for each two classes, which the log-determinants need for their mutual information."""
