# Runs every night. Started by hand with a pin, it checks that release and ends in the gate.
# To sign a release's records and demand the signature, set the secret LLAMA_HARNESS_SIGNING_KEY and the variable
# LLAMA_HARNESS_PUBLIC_KEY.
name: llama-harness
run-name: ${{ inputs.pin && format('Pre-release {0}', inputs.pin) || 'Nightly' }}

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      pin:
        description: The pin's name, or the full hash of the commit to release. Empty for a nightly, which has no gate
        type: string

concurrency: ${{ github.workflow_ref }}-${{ inputs.pin }}
