"""Write a self-contained HTML report on one training job, or on several side by side."""
