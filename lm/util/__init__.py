"""What all other packages use: errors, messages, TensorFlow's set-up, and how settings are declared."""
