/**
 * Finds which run in the log belongs to which cell of a notebook.
 *
 * A cell's id says so. But a notebook older than nbformat 4.5 saves no ids, so its cells get new ones each time
 * it is opened, and papermill sends none. Such cells are known by their code.
 */

import type { ICellModel, ICodeCellModel } from '@jupyterlab/cells';

import type { Group } from './api-types';

const ADLER = 65521;

/** The Adler-32 of a cell's code, as the server gives it for a run. */
export function checksumOf(cell: ICellModel): number {
  let [low, high] = [1, 0];
  for (const byte of new TextEncoder().encode(cell.sharedModel.getSource())) {
    low = (low + byte) % ADLER;
    high = (high + low) % ADLER;
  }
  return high * 0x10000 + low;
}

/** Gives each of `cells` that ran under an earlier id that id. `runs` has the latest run of each id. */
export function earlierIds(cells: ICellModel[], runs: Map<string, Group>): Map<string, string> {
  const present = new Set(cells.map(cell => cell.id));
  const orphans = [...runs].filter(([id]) => !present.has(id)).sort(([, a], [, b]) => b.first - a.first);
  const found = new Map<string, string>();
  if (!orphans.length) {
    return found;
  }
  // Of several cells with the same code, the one that ran last gets the last run.
  const count = (cell: ICellModel) => (cell as ICodeCellModel).executionCount ?? 0;
  const unknown = cells.filter(cell => cell.type === 'code' && !runs.has(cell.id));
  for (const cell of unknown.sort((a, b) => count(b) - count(a))) {
    const checksum = checksumOf(cell);
    const index = orphans.findIndex(([, run]) => run.checksum === checksum);
    for (const [id] of index < 0 ? [] : orphans.splice(index, 1)) {
      found.set(cell.id, id);
    }
  }
  return found;
}
