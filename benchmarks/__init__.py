"""Speed, memory and accuracy of simkernels beside plain torch."""
