name: llama-harness
description: Build and verify cells of a matrix on this runner, and upload their records whatever happens.

inputs:
  cell:
    description: A cell's id, or a recipe's name in the matrix.
    required: true
  matrix:
    description: The matrix file. Empty for the default one.
    default: ""
  pin:
    description: A pin or commit in place of the matrix's.
    default: ""
  at:
    description: Where the matrix's branches were, as `matrix --emit github` gives it.
    default: ""
  build-only:
    description: Build, and run nothing.
    default: "false"
  signing-key:
    description: A private key, from a secret, to sign the records with.
    default: ""

runs:
  using: composite
  steps:
    # With the runner's own Python: setup-python does not work on a self-hosted Mac, nor in many containers.
    - name: Install llama-harness
      shell: bash
      run: |
        root="$GITHUB_ACTION_PATH/../../.."
        export LLAMA_HARNESS_PACKAGE="$root" PIP_CONSTRAINT="$root/constraints.txt"
        source "$root/harness/release/ci/install.sh"

    # A self-hosted runner keeps its own cache.
    - if: runner.environment == 'github-hosted'
      uses: actions/cache@v5
      with:
        path: |
          ~/.cache/ccache
          ~/Library/Caches/ccache
        key: ccache-${{ inputs.cell }}-${{ github.run_id }}
        restore-keys: ccache-${{ inputs.cell }}-

    - name: Run the cell
      shell: bash
      env:
        CELL: ${{ inputs.cell }}
        MATRIX: ${{ inputs.matrix }}
        PIN: ${{ inputs.pin }}
        AT: ${{ inputs.at }}
        BUILD_ONLY: ${{ inputs.build-only == 'true' && '--build-only' || '' }}
      run: llama-harness matrix --only="$CELL" --pin="$PIN" --at="$AT" --logs="$RUNNER_TEMP/records" ${BUILD_ONLY:+"$BUILD_ONLY"} -- "$MATRIX"

    - name: Sign the records
      if: ${{ !cancelled() && inputs.signing-key != '' }}
      shell: bash
      env:
        KEY: ${{ inputs.signing-key }}
      # One at a time, so that a record which cannot be signed does not hold back the others.
      run: |
        shopt -s nullglob
        for run in "$RUNNER_TEMP"/records/*/; do
          llama-harness attest --key <(printf '%s\n' "$KEY") "$run" || status=$?
        done
        exit "${status:-0}"

    - name: Summarise
      if: always()
      shell: bash
      run: |
        mkdir -p "$RUNNER_TEMP/records"
        llama-harness report --logs "$RUNNER_TEMP/records" --format markdown >> "$GITHUB_STEP_SUMMARY"
        llama-harness report --logs "$RUNNER_TEMP/records" --format github

    - if: always()
      uses: actions/upload-artifact@v6
      with:
        name: records-${{ inputs.cell }}-${{ github.run_attempt }}
        path: ${{ runner.temp }}/records
        if-no-files-found: ignore
