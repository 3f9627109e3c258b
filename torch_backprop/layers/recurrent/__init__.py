"""RNN, LSTM and GRU. Read `cells.py` for one step, `through_time.py` for a sequence, and `stack.py` for layers."""
