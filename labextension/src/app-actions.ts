import type { ServiceManager } from '@jupyterlab/services';

import type { Group } from './api-types';

/** What the panel's views and actions ask of the application around them. The plugin implements it. */
export interface AppActions {
  readonly services: ServiceManager.IManager;
  /** Show the notebook's cell that ran as `group`. */
  goTo(group: Group): unknown;
  /** Execute one of the application's commands. */
  run(command: string): void;
  /** Do `work`, which changes files on disk, and then bring open editors and the file browser up to date. */
  changingFiles<T>(work: () => Promise<T>): Promise<T>;
}
