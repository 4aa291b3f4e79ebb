"""From flows to findings: detectors observe, links join what they observe, and text comes last."""
