"""pcap and pcapng files, as the events of a trace that saw no kernel."""
