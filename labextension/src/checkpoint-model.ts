/** Works out, from a kernel's checkpoints and its log, where a rewind can go and what it takes back. */

import type { Checkpoint, Group } from './api-types';
import { inert, timeOfDay } from './format';
import type { KernelModel } from './kernel-model';

/** The label under which the warden saves the present, so that a rewind can be taken back. */
const BEFORE_REWIND = 'before the rewind';

export function checkpointOf(kernel: KernelModel, id: string | null | undefined): Checkpoint | undefined {
  return kernel.saved?.checkpoints.find(each => each.id === id);
}

/** The checkpoint whose state the kernel had as a run began, if it is kept and a sandbox can restore it. */
export function checkpointBefore(kernel: KernelModel, run: Group): Checkpoint | undefined {
  return kernel.hasCheckpoints ? checkpointOf(kernel, kernel.saved?.before[run.cell ?? 0]) : undefined;
}

export function takesRewindBack(checkpoint: Checkpoint): boolean {
  return checkpoint.automatic && checkpoint.label === BEFORE_REWIND;
}

/** The checkpoint that takes the last rewind back. */
export function wayBack(kernel: KernelModel): Checkpoint | undefined {
  return kernel.hasCheckpoints ? checkpointOf(kernel, kernel.cache.rewound?.previous) : undefined;
}

/** Whether a checkpoint holds what a cell did. */
export function holds({ cell: last, taken_back }: Checkpoint, cell: number): boolean {
  return cell <= last && !taken_back.some(([first, end]) => first <= cell && cell <= end);
}

/** The runs that a rewind to `checkpoint` would take back, oldest first. */
export function runsSince(kernel: KernelModel, checkpoint: Checkpoint): Group[] {
  return kernel.cache.groups
    .filter(run => run.cell && !run.taken_back && !holds(checkpoint, run.cell))
    .reverse();
}

/** The runs that were taken back, and that a rewind to `checkpoint` would bring back. */
export function runsRegained(kernel: KernelModel, checkpoint: Checkpoint): Group[] {
  return kernel.cache.groups.filter(run => run.cell && run.taken_back && holds(checkpoint, run.cell));
}

/** The groups before `run` since its sandbox started, newest first. */
function earlierGroups(kernel: KernelModel, run: Group): Group[] {
  const earlier = kernel.cache.groups.filter(each => each.first < run.first);
  const start = earlier.findIndex(each => each.cell === null && each.title === 'start');
  return start < 0 ? earlier : earlier.slice(0, start);
}

/** The last run before `run` that can be returned to. */
export function nearestBefore(kernel: KernelModel, run: Group): Group | undefined {
  return earlierGroups(kernel, run).find(each => !each.taken_back && checkpointBefore(kernel, each));
}

/** Says why there is no checkpoint from just before `run`. */
export function whyNot(kernel: KernelModel, run: Group | undefined): string {
  const { status } = kernel;
  const note = inert(status?.checkpoints_note ?? '');
  if (!status) {
    return 'No sandbox is running for this kernel. Restart the kernel first.';
  }
  if (status.checkpoints === 'off' || kernel.savedError) {
    return kernel.savedError ?? note;
  }
  if (!run) {
    return 'This cell has not run on this kernel.';
  }
  if (!earlierGroups(kernel, run).some(each => each.cell !== null || each.after_cell !== null)) {
    return 'This was the kernel’s first cell. To go back before it, restart the kernel and undo its files.';
  }
  if (status.checkpoints === 'manual') {
    return 'No checkpoint was taken just before this cell. With checkpoints = "auto", they are taken for you.';
  }
  const usual =
    'No checkpoint from just before this cell is kept. One is taken when the kernel has been idle for a ' +
    'second and saving is quick, so not during Run All. Old ones are dropped to make room.';
  return `${usual} ${note}`.trim();
}

export function placeOf(afterCell: unknown): string {
  return afterCell ? `after cell ${inert(afterCell)}` : 'the start';
}

export function placeOfCheckpoint(checkpoint: Checkpoint): string {
  return holds(checkpoint, checkpoint.cell) ? placeOf(checkpoint.cell) : 'after a rewind';
}

export function nameOfCheckpoint(checkpoint: Checkpoint): string {
  return checkpoint.label ? inert(checkpoint.label) : placeOfCheckpoint(checkpoint);
}

export function timeOfCheckpoint({ time }: Checkpoint): string {
  return timeOfDay(new Date(time * 1000).toISOString());
}
