"""Filter languages, and their translation to BPF instructions."""
