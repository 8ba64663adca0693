/** The button in a cell's margin that shows whether the kernel can be rewound to before that cell. */

import type { Cell } from '@jupyterlab/cells';
import { ReactWidget } from '@jupyterlab/ui-components';
import type { PanelLayout } from '@lumino/widgets';
import React from 'react';

import { rewindIcon } from './icons';

export class RewindButton extends ReactWidget {
  private possible = false;

  /** `whyNot` reads the whole outline of the log, so it is called only when the pointer arrives. */
  constructor(
    cell: Cell,
    private readonly act: () => unknown,
    private readonly whyNot: () => string,
  ) {
    super();
    this.addClass('jp-Sandbox-rewind');
    void cell.ready.then(
      () => cell.isDisposed || this.isDisposed || (cell.layout as PanelLayout).addWidget(this),
    );
  }

  setPossible(possible: boolean): void {
    if (possible !== this.possible) {
      this.possible = possible;
      this.update();
    }
  }

  render(): React.JSX.Element {
    const label = this.possible ? 'Rewind to before this cell' : 'Cannot rewind to before this cell';
    return (
      <button
        data-possible={this.possible}
        aria-label={label}
        title={label}
        onPointerEnter={event =>
          (event.currentTarget.title = this.possible ? label : `${label}. ${this.whyNot()}`)
        }
        onClick={event => event.detail > 1 || this.act()}
      >
        <rewindIcon.react tag="span" className="jp-Sandbox-icon" />
      </button>
    );
  }
}
