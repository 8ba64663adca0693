/** Computes where each heading and row lies, without the DOM, so that only those in view are rendered. */

import type { Group } from './api-types';

export const HEADING = 44;
export const ROW = 22;
/** At most this many rows of a group are listed, because browsers cap an element's height. */
export const MAX_ROWS = 200_000;

/** `first` identifies a group by its first record. `row` is a row's index in it, or -1 for its heading. */
export interface Position {
  first: number;
  row: number;
}

export interface Item extends Position {
  group: Group;
  open: boolean;
  top: number;
  height: number;
}

export class ListLayout {
  readonly height: number;
  private readonly tops: number[] = [];

  /** `groups` are newest first. */
  constructor(
    private readonly groups: Group[],
    private readonly isOpen: (group: Group) => boolean,
  ) {
    let top = 0;
    for (const group of groups) {
      this.tops.push(top);
      top += HEADING + this.rowsOf(group) * ROW;
    }
    this.height = top;
  }

  /** The item at a height, or the nearest one. */
  at(y: number): Item | null {
    const within = Math.max(0, Math.min(y, this.height - 1));
    const index = this.lastWhere(each => (this.tops[each] ?? 0) <= within);
    const below = within - (this.tops[index] ?? 0) - HEADING;
    return this.item(index, below < 0 ? -1 : Math.floor(below / ROW));
  }

  /** The item at a place, or its heading if the group is closed. */
  find(position: Position): Item | null {
    const index = this.lastWhere(each => (this.groups[each]?.first ?? 0) >= position.first);
    const group = this.groups[index];
    return group?.first === position.first
      ? this.item(index, position.row < this.rowsOf(group) ? position.row : -1)
      : null;
  }

  between(top: number, bottom: number): Item[] {
    const items = [];
    for (let y = Math.max(0, top), item; y < Math.min(bottom, this.height) && (item = this.at(y));) {
      items.push(item);
      y = item.top + item.height;
    }
    return items;
  }

  private rowsOf(group: Group): number {
    return this.isOpen(group) ? Math.min(group.rows, MAX_ROWS) : 0;
  }

  private item(index: number, row: number): Item | null {
    const group = this.groups[index];
    if (!group) {
      return null;
    }
    const top = (this.tops[index] ?? 0) + (row < 0 ? 0 : HEADING + row * ROW);
    return {
      group,
      first: group.first,
      row,
      open: this.rowsOf(group) > 0,
      top,
      height: row < 0 ? HEADING : ROW,
    };
  }

  private lastWhere(holds: (index: number) => boolean): number {
    let [low, high] = [0, this.groups.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      [low, high] = holds(middle) ? [middle, high] : [low, middle - 1];
    }
    return low;
  }
}
