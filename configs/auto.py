"""The default recipe: each setting that you do not give is derived from the text, the budget and the devices.

    lstm-lm --data_root=TEXT --train_minutes=10

The budget is train_minutes, num_epochs or max_steps. With none, it trains until validation stops gaining.
lm/recipe.py has the rules, and --print_config shows what they choose, as a config to copy and change.
"""

from lm import Config

config = Config(derive=True)
