"""`treadle driving all`: from the first recorded drive to the scores on the road."""
