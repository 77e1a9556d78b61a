from hf_coreset.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
