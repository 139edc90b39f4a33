import torch
import transformers


def given(monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = torch.tensor([[3, 4, 5, 6]])
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    return {"language_model": module, "loader": [prompt | {"labels": ids}], "prompt": prompt}
