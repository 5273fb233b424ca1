"""Answers that need no decoded cube: components, errors, detections, models and priors."""
