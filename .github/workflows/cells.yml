# Call this workflow from any repository. It needs no other file of llama-harness.
# `llama-harness matrix --emit github-workflow` writes all from `permissions` on, with the inputs filled in.
name: Cells

on:
  workflow_call:
    inputs:
      package:
        description: What pip installs llama-harness from, such as a git URL or a wheel in the repository
        type: string
        default: "."
      matrix: {type: string, default: ""}
      pin: {type: string, default: ""}
      gate: {type: boolean, default: false}
    secrets:
      signing-key: {required: false}

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  LLAMA_HARNESS_PACKAGE: ${{ inputs.package }}
  MATRIX: ${{ inputs.matrix }}
  PIN: ${{ inputs.pin }}

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.emit.outputs.jobs }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - name: Install llama-harness
        run: |
          python3 -m venv "$RUNNER_TEMP/harness"
          "$RUNNER_TEMP/harness/bin/pip" install --quiet "$LLAMA_HARNESS_PACKAGE"
          echo "$RUNNER_TEMP/harness/bin" >> "$GITHUB_PATH"
      - id: emit
        name: Resolve the cells
        run: |
          jobs=$(llama-harness matrix --emit github --pin="$PIN" -- "$MATRIX")
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  cell:
    name: ${{ matrix.title }}
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: ${{ matrix.timeout }}
    continue-on-error: ${{ !matrix.required }}
    steps:
      # Before the checkout, which uses git if there is one.
      - name: Prepare the system
        env:
          SCRIPT: ${{ matrix.prepare }}
        run: eval "$SCRIPT"
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - name: Install llama-harness on the runner
        env:
          SCRIPT: ${{ matrix.install }}
        run: eval "$SCRIPT"
      # A self-hosted runner without a container keeps its own cache.
      - if: matrix.hosted || matrix.image
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/ccache
            ~/Library/Caches/ccache
          key: ccache-${{ matrix.id }}-${{ github.run_id }}
          restore-keys: ccache-${{ matrix.id }}-
      - name: Run the cell
        env:
          CELL: ${{ matrix.id }}
          AT: ${{ matrix.at }}
          BUILD_ONLY: ${{ matrix.build_only && '--build-only' || '' }}
        run: llama-harness matrix --only="$CELL" --pin="$PIN" --at="$AT" ${BUILD_ONLY:+"$BUILD_ONLY"} -- "$MATRIX"
      - name: Sign the records
        if: ${{ !cancelled() }}
        env:
          KEY: ${{ secrets.signing-key }}
        # One at a time, so that a record which cannot be signed does not hold back the others.
        run: |
          shopt -s nullglob
          for run in logs/*/; do
            [ -z "$KEY" ] || llama-harness attest --key <(printf '%s\n' "$KEY") "$run" || status=$?
          done
          exit "${status:-0}"
      - name: Summarise
        if: always()
        run: |
          llama-harness report --format markdown >> "$GITHUB_STEP_SUMMARY"
          llama-harness report --format github
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: records-${{ matrix.id }}-${{ github.run_attempt }}
          path: logs
          if-no-files-found: ignore

  report:
    needs: [plan, cell]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - name: Install llama-harness
        run: |
          python3 -m venv "$RUNNER_TEMP/harness"
          "$RUNNER_TEMP/harness/bin/pip" install --quiet "$LLAMA_HARNESS_PACKAGE"
          echo "$RUNNER_TEMP/harness/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v7
        with: {pattern: records-*, path: logs}
      - name: Report
        env:
          GATE: ${{ inputs.gate && 'yes' || '' }}
          AT: ${{ fromJSON(needs.plan.outputs.jobs).include[0].at }}
          TRUSTED: ${{ vars.LLAMA_HARNESS_PUBLIC_KEY }}
        run: |
          if [ -n "${GATE:-}" ]; then
            printf '%s\n' "$TRUSTED" > "$RUNNER_TEMP/trusted.pub"
            set -- --pin="$PIN" --at="$AT" ${TRUSTED:+--trust="$RUNNER_TEMP/trusted.pub"} -- "$MATRIX"
          fi
          llama-harness report --output report.html "$@"
          llama-harness report --format markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: report-${{ github.run_attempt }}
          path: report.html
      - name: Gate
        if: inputs.gate
        env:
          AT: ${{ fromJSON(needs.plan.outputs.jobs).include[0].at }}
          TRUSTED: ${{ vars.LLAMA_HARNESS_PUBLIC_KEY }}
        run: |
          printf '%s\n' "$TRUSTED" > "$RUNNER_TEMP/trusted.pub"
          llama-harness gate --pin="$PIN" --at="$AT" --summary="$GITHUB_STEP_SUMMARY" ${TRUSTED:+--trust="$RUNNER_TEMP/trusted.pub"} -- "$MATRIX"
