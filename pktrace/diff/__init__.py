"""`pktrace diff`: where two traces part ways."""
