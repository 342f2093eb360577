"""fastai's recipes. Imported only when one is used, as importing fastai takes seconds."""
