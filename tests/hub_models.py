"""The public models that the tests use. Run as a module, it fetches them into the Hugging Face cache."""

from snapserve.snapshot.hub import HubModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

if __name__ == "__main__":
    for model in (SMOL, GPT2):
        HubModel(model).download()
